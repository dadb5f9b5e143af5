"""`audit`: which tests to run, their verdict, and the result."""
