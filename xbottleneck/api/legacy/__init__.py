"""What files from earlier versions need. Nothing here is used to make a new model."""
