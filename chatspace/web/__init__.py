"""What every HTTP request passes before it reaches the page or the API."""
