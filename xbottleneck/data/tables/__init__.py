"""Table readers: from bytes to rows, to named columns, to labels and concepts."""
