"""The chaos driver: faults under load, judged by a record that the product has no hand in."""
