"""What a job promises: processors, routers, middleware, validation and schemas."""
