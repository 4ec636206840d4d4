"""Many runs that answer one question: `compare` tries the plans that it is given, and `tune` searches."""
