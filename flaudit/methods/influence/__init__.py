"""The default tracing: who taught the behaviour along directions that honest updates leave alone (docs/method.md)."""
