"""What is built from many attacks or audits."""
