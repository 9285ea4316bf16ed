"""What the controls do. An action gets the tab and every control's value, and returns what to change on the page."""
