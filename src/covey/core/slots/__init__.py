"""The slots of a plan: what a part in each must do, and the default that changes nothing."""
