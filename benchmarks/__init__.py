"""Speed, accuracy and soak runs. docs/performance.md gives the commands and the latest figures."""
