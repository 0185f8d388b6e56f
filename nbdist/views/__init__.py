"""Records rendered as text, static HTML and widgets."""
