"""The mask view, and the ways to choose and change a mask."""
