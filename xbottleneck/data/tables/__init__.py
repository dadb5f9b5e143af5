"""Tables as people save them: from bytes to rows, to named columns, to concepts."""
