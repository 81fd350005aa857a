"""The output folder, which is a run's only state: manifest, parts and statistics."""
