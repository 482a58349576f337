"""Taking a traced backdoor out of the released model, and testing the result."""
