"""Programs and files from the release of version 0.1.0 keep working."""
