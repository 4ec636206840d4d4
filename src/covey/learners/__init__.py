"""One package for each tensor library. Importing this one loads none of them."""
