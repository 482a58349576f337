"""Small tools that know nothing of federated learning, and that several packages share."""
