"""The pass over the log, which measures every update on a behaviour. It judges nothing."""
