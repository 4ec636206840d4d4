"""One reader per file format. Each returns arrays as stored, and imports its library only when used."""
