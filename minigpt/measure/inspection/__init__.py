"""`inspect` writes one page on some texts' losses, and on a model's attention and positions."""
