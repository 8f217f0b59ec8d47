"""Expert-placement reports: from a profile to figures (`analysis`), and from those to text, JSON or a page."""
