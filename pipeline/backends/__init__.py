"""What generates tokens for requests. Each backend implements `Backend` from `pipeline/requests.py`."""
