"""Every use of torch's or Transformers' private API."""
