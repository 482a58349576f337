"""Taking what some clients taught out of the released model, and testing the result."""
