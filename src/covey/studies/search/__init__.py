"""The pieces of `tune`. A trial is one plan, and an attempt is its run under one seed."""
