# LiteLLM's proxy as a gateway to all of the server's models:
#   RAYSPONSE_BASE_URL=http://127.0.0.1:8000/v1 RAYSPONSE_KEY=unused litellm --config litellm.yaml --host 127.0.0.1
model_list:
  - model_name: "*"
    litellm_params:
      model: openai/*
      api_base: os.environ/RAYSPONSE_BASE_URL
      api_key: os.environ/RAYSPONSE_KEY
