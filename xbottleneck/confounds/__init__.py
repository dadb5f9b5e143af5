"""`check_data`, and accuracy within groups of images such as hospitals."""
