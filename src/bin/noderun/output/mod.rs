//! What the program shows and writes.
