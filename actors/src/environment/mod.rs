//! Reads a rank's place in its job from the variables that launchers set.
