"""Makes the batch or the images smaller, for those who opt in. The function may then run several times."""
