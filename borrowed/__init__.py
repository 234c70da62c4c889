"""Parts that other papers gave us: a backbone and an optimizer. Internal."""
