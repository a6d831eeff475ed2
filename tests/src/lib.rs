//! Machine descriptions and their sysfs trees.
