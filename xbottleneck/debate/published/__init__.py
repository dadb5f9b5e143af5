"""The machinery of "Explaining Image Classification with Visual Debates": judge and players."""
