// The page at /docs.

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#api",
  deepLinking: true,
  tryItOutEnabled: true,
  displayRequestDuration: true,
  defaultModelsExpandDepth: -1,  // Each route shows its own schemas.
  validatorUrl: null,  // The default is another host.
});
