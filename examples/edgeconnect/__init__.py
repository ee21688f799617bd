"""EdgeConnect (Nazeri et al., 2019): draw the missing edges first, then paint between them."""
