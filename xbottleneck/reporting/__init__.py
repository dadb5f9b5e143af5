"""The report: one HTML page, made from each method's section."""
