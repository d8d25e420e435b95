"""What the gateway, its front and the client must all compute alike when they answer a query. It does no I/O."""
