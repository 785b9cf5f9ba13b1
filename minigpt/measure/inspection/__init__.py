"""`inspect`: one page on what a model does with some texts."""
