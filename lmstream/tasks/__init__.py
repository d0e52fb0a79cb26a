"""One file a task: how texts become blocks, and what their loss is."""
