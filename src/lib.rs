//! Discovers a GPU node and plans where each task runs.
