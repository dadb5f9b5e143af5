"""What every other package needs: errors, checks, names, files, progress, seeds and plugins."""
