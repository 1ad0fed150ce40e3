"""Every route's description, in the sections of /docs. A new route needs an entry here."""

from openai.types import Batch, Completion, CreateEmbeddingResponse, FileObject, VectorStore
from openai.types.chat import ChatCompletion
from openai.types.conversations import Conversation
from openai.types.responses import InputTokenCountResponse
from openai.types.vector_stores import VectorStoreFile, VectorStoreFileBatch

from raysponse.api.batches.routes import NewBatch
from raysponse.api.completions.chat_body import ChatBody
from raysponse.api.completions.text_body import CompletionsBody
from raysponse.api.conversations import Metadata, NewConversation, NewItems
from raysponse.api.messages.body import CountBody, MessagesBody
from raysponse.api.openapi import replies
from raysponse.api.openapi.operation import Operation
from raysponse.api.openapi.replies import Deleted, Page, ReplyItem, ResponseReply, Verdict
from raysponse.api.responses.body import ResponsesBody
from raysponse.api.responses.routes import RetrieveQuery
from raysponse.api.retrieval import bodies
from raysponse.api.retrieval.embeddings import EmbeddingsBody, RerankBody
from raysponse.api.retrieval.files import FileForm, FileQuery
from raysponse.api.tokens import DetokenizeBody, TokenizeBody
from raysponse.api.usage import UsageQuery
from raysponse.core.paging import PageQuery

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]

RESPONSES = {
    "POST /v1/responses": Operation(
        "Create a response",
        "The model answers `input`, which is a text or a list of items. With `stream: true` the reply is server-sent "
        "events. The same path takes a WebSocket.",
        ResponseReply,
        body=ResponsesBody,
        example={"input": QUESTION, "max_output_tokens": 64},
        streams=True,
    ),
    "POST /v1/responses/input_tokens": Operation(
        "Count input tokens",
        "Counts the tokens of the prompt that this request would make. Nothing is generated.",
        InputTokenCountResponse,
        body=ResponsesBody,
        example={"input": QUESTION},
    ),
    "POST /v1/responses/explain": Operation(
        "Explain a request",
        "Shows the prompt that this request would make, each setting with its source, and what would be ignored.",
        replies.Explanation,
        body=ResponsesBody,
        example={"input": QUESTION, "temperature": 0.2},
    ),
    "POST /v1/responses/compact": Operation(
        "Compact a conversation",
        "Has the model summarize a long input. Send the reply's `output` in place of that input from then on.",
        replies.Compacted,
        body=ResponsesBody,
        example={"input": [*MESSAGES, {"role": "assistant", "content": "Paris."}]},
    ),
    "GET /v1/responses/{id}": Operation(
        "Get a response",
        "Gives a stored response. With `stream`, it follows one that runs in the background.",
        ResponseReply,
        query=RetrieveQuery,
        streams=True,
    ),
    "DELETE /v1/responses/{id}": Operation("Delete a response", "Removes a response from the store.", Deleted),
    "POST /v1/responses/{id}/cancel": Operation(
        "Cancel a response", "Stops a response that was created with `background: true`.", ResponseReply
    ),
    "GET /v1/responses/{id}/input_items": Operation(
        "List a response's input", "Lists the input items of a stored response.", Page[ReplyItem], query=PageQuery
    ),
}

CONVERSATIONS = {
    "POST /v1/conversations": Operation(
        "Create a conversation",
        "A response that names it in `conversation` reads its items, and adds its own.",
        Conversation,
        body=NewConversation,
        example={"metadata": {"topic": "geography"}},
    ),
    "GET /v1/conversations/{id}": Operation("Get a conversation", "Gives it without its items.", Conversation),
    "POST /v1/conversations/{id}": Operation(
        "Update a conversation",
        "Replaces its `metadata`. Null clears that.",
        Conversation,
        body=Metadata,
        example={"metadata": {"topic": "France"}},
    ),
    "DELETE /v1/conversations/{id}": Operation("Delete a conversation", "Removes it from the store.", Deleted),
    "POST /v1/conversations/{id}/items": Operation(
        "Add items",
        "Adds items at the end of a conversation. No model answers them.",
        Page[ReplyItem],
        body=NewItems,
        example={"items": MESSAGES},
    ),
    "GET /v1/conversations/{id}/items": Operation(
        "List items", "Lists a conversation's items, a page at a time.", Page[ReplyItem], query=PageQuery
    ),
    "GET /v1/conversations/{id}/items/{item_id}": Operation("Get an item", "Gives one item.", ReplyItem),
    "DELETE /v1/conversations/{id}/items/{item_id}": Operation(
        "Delete an item", "Removes one item, and gives the conversation.", Conversation
    ),
}

COMPLETIONS = {
    "POST /v1/chat/completions": Operation(
        "Create a chat completion",
        "The model answers `messages`, in OpenAI's Chat Completions format.",
        ChatCompletion,
        body=ChatBody,
        example={"messages": MESSAGES, "max_completion_tokens": 64},
        streams=True,
    ),
    "POST /v1/completions": Operation(
        "Complete a text",
        "The model continues `prompt` as it is, with no chat template.",
        Completion,
        body=CompletionsBody,
        example={"prompt": "The capital of France is", "max_tokens": 8},
        streams=True,
    ),
}

ANTHROPIC = {
    "POST /v1/messages": Operation(
        "Create a message",
        "The model answers `messages`, in Anthropic's format. The key may also be in the header `x-api-key`.",
        replies.MessageReply,
        body=MessagesBody,
        example={"messages": MESSAGES, "max_tokens": 64},
        error=replies.MessagesErrorReply,
        streams=True,
    ),
    "POST /v1/messages/count_tokens": Operation(
        "Count a message's tokens",
        "Counts the tokens of the prompt that these messages would make.",
        replies.MessageTokenCount,
        body=CountBody,
        example={"messages": MESSAGES},
        error=replies.MessagesErrorReply,
    ),
}

EMBEDDINGS = {
    "POST /v1/embeddings": Operation(
        "Embed texts",
        "Gives a vector for each text. The server must serve an embedding model.",
        CreateEmbeddingResponse,
        body=EmbeddingsBody,
        example={"input": QUESTION},
    ),
    "POST /v1/rerank": Operation(
        "Rank documents",
        "Sorts `documents` by how well they answer `query`. The server must serve a reranker.",
        replies.Reranked,
        body=RerankBody,
        example={"query": QUESTION, "documents": ["Rome is in Italy.", "Paris is France's capital."]},
    ),
}

FILES = {
    "POST /v1/files": Operation(
        "Upload a file",
        "Stores a file, which requests, vector stores and batches can then name by its id. With the further part "
        "`expires_after[seconds]`, it is deleted after that time.",
        FileObject,
        body=FileForm,
        is_upload=True,
    ),
    "GET /v1/files": Operation("List files", "Lists your files, a page at a time.", Page[FileObject], query=FileQuery),
    "GET /v1/files/{id}": Operation("Get a file", "Gives its name, size and purpose.", FileObject),
    "DELETE /v1/files/{id}": Operation("Delete a file", "Removes it, also from every vector store.", Deleted),
    "GET /v1/files/{id}/content": Operation("Download a file", "Gives its bytes.", None),
}

VECTOR_STORES = {
    "POST /v1/vector_stores": Operation(
        "Create a vector store",
        "It holds files for the tool `file_search`. The server must serve an embedding model.",
        VectorStore,
        body=bodies.NewVectorStore,
        example={"name": "handbook"},
    ),
    "GET /v1/vector_stores": Operation(
        "List vector stores", "Lists your stores, a page at a time.", Page[VectorStore], query=bodies.ListQuery
    ),
    "GET /v1/vector_stores/{id}": Operation(
        "Get a vector store", "Gives it with the counts of its files.", VectorStore
    ),
    "POST /v1/vector_stores/{id}": Operation(
        "Update a vector store",
        "Changes the fields that the body names. Null clears one.",
        VectorStore,
        body=bodies.VectorStoreChange,
        example={"name": "staff handbook"},
    ),
    "DELETE /v1/vector_stores/{id}": Operation(
        "Delete a vector store", "Removes it. Its files stay uploaded.", Deleted
    ),
    "POST /v1/vector_stores/{id}/search": Operation(
        "Search a vector store",
        "Gives the passages that best match `query`, by their meaning and their words.",
        replies.SearchResults,
        body=bodies.VectorStoreSearch,
        example={"query": "How many days of leave do I get?"},
    ),
    "POST /v1/vector_stores/{id}/files": Operation(
        "Attach a file",
        "Indexes an uploaded file in the background. Searches see it once its status is `completed`.",
        VectorStoreFile,
        body=bodies.NewVectorStoreFile,
        example={"file_id": "FILE_ID"},
    ),
    "GET /v1/vector_stores/{id}/files": Operation(
        "List attached files",
        "Lists a store's files, a page at a time.",
        Page[VectorStoreFile],
        query=bodies.FilesQuery,
    ),
    "GET /v1/vector_stores/{id}/files/{file_id}": Operation(
        "Get an attached file", "Gives its status, and `last_error` if it could not be indexed.", VectorStoreFile
    ),
    "POST /v1/vector_stores/{id}/files/{file_id}": Operation(
        "Set a file's attributes",
        "Replaces the `attributes` by which a search can filter. Null clears them.",
        VectorStoreFile,
        body=bodies.FileAttributes,
        example={"attributes": {"year": 2025}},
    ),
    "DELETE /v1/vector_stores/{id}/files/{file_id}": Operation(
        "Detach a file", "Takes it out of this store. It stays uploaded.", Deleted
    ),
    "GET /v1/vector_stores/{id}/files/{file_id}/content": Operation(
        "Get a file's text", "Gives the text that was read from the file.", replies.FileText
    ),
    "POST /v1/vector_stores/{id}/file_batches": Operation(
        "Attach several files",
        "Indexes uploaded files in the background, as one file batch.",
        VectorStoreFileBatch,
        body=bodies.NewFileBatch,
        example={"file_ids": ["FILE_ID"]},
    ),
    "GET /v1/vector_stores/{id}/file_batches/{batch_id}": Operation(
        "Get a file batch", "Gives its status and the counts of its files.", VectorStoreFileBatch
    ),
    "POST /v1/vector_stores/{id}/file_batches/{batch_id}/cancel": Operation(
        "Cancel a file batch", "Stops indexing those of its files that are not done.", VectorStoreFileBatch
    ),
    "GET /v1/vector_stores/{id}/file_batches/{batch_id}/files": Operation(
        "List a file batch's files", "Lists them, a page at a time.", Page[VectorStoreFile], query=bodies.FilesQuery
    ),
}

BATCHES = {
    "POST /v1/batches": Operation(
        "Create a batch",
        "Answers a file of requests, one on each line, in the background. Upload it first, with the purpose `batch`.",
        Batch,
        body=NewBatch,
        example={"input_file_id": "FILE_ID", "endpoint": "/v1/responses"},
    ),
    "GET /v1/batches": Operation("List batches", "Lists your batches, a page at a time.", Page[Batch], query=PageQuery),
    "GET /v1/batches/{id}": Operation(
        "Get a batch", "Gives its progress, and at its end the ids of the files with its answers and errors.", Batch
    ),
    "POST /v1/batches/{id}/cancel": Operation("Cancel a batch", "Stops a batch that has not ended.", Batch),
}

MODELS = {
    "GET /v1/models": Operation(
        "List models",
        "Lists the served models with their status. Asking wakes none. Anthropic's clients get Anthropic's format.",
        replies.ModelList,
    ),
    "GET /v1/models/{name}": Operation("Get a model", "Gives one model's context and status.", replies.ModelCard),
    "POST /tokenize": Operation(
        "Tokenize",
        "Gives the token ids of a `prompt`, or of the prompt that `messages` would make.",
        replies.Tokenized,
        body=TokenizeBody,
        example={"prompt": QUESTION},
    ),
    "POST /detokenize": Operation(
        "Detokenize",
        "Gives the text of token ids.",
        replies.Detokenized,
        body=DetokenizeBody,
        example={"tokens": [72, 73]},
    ),
    "GET /tokenizer_info": Operation(
        "Describe a tokenizer", "Gives a model's special tokens and chat template.", replies.TokenizerInfo
    ),
}

SERVER = {
    "GET /v1/usage": Operation(
        "List usage", "Gives your requests and tokens, by day and model.", replies.UsageList, query=UsageQuery
    ),
    "GET /live": Operation("Is it running?", "200 while the ingress runs. It needs no key.", Verdict, error=Verdict),
    "GET /health": Operation(
        "Can it answer?",
        "200 while a reply can be made, and otherwise 503 with the reason. It needs no key.",
        Verdict,
        error=Verdict,
    ),
    "GET /ready": Operation(
        "Has every model started?",
        "200 once every model can answer or is allowed to sleep, and otherwise 503 with the reason. It needs no key.",
        Verdict,
        error=Verdict,
    ),
}

SECTIONS = {
    "Responses": RESPONSES,
    "Conversations": CONVERSATIONS,
    "Chat and completions": COMPLETIONS,
    "Anthropic's messages": ANTHROPIC,
    "Embeddings and rerank": EMBEDDINGS,
    "Files": FILES,
    "Vector stores": VECTOR_STORES,
    "Batches": BATCHES,
    "Models and tokens": MODELS,
    "The server": SERVER,
}
