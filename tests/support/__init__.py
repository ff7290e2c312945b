"""What the tests share: one module for each folder of tests."""
