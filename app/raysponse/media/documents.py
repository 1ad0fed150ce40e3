"""Reads documents: their text, their pages' pictures, and their chunks.

A document can crash or stall its parser, so this is also the program of a process that does one job under limits.
Each parser is imported where it is used, since every document pays for that process's start.
"""

import io
import json
import pickle
import resource
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from semantic_text_splitter import TextSplitter

MAX_CHARACTERS = 20_000_000
MAX_PICTURED_PAGES = 16  # In a longer PDF, only the pages without text get a picture.
PICTURE_SIDE = 1536
PDF_MARK = b"%PDF-"
ZIP_MARK = b"PK\x03\x04"
OLD_OFFICE_MARK = b"\xd0\xcf\x11\xe0"  # Office also wraps a document that has a password in this format.
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
NO_TEXT = "It has no text. If it is a scan, add a text layer with OCR first"
OUT_OF_MEMORY = "Reading it takes too much memory"

T = TypeVar("T", covariant=True)


class BadDocument(Exception):
    """The message says why, in words that quote nothing of the document."""


class UnsupportedDocument(BadDocument):
    """Its format is not one that is read."""


@dataclass(frozen=True)
class Page:
    text: str
    picture: bytes | None = None  # A JPEG.


class Job(Protocol[T]):
    def run(self, data: bytes) -> T: ...


@dataclass(frozen=True)
class ReadPages:
    """For a prompt. Any format but PDF is one page."""

    max_pictures: int

    def run(self, data: bytes) -> list[Page]:
        pages = _pdf_pages(data, self.max_pictures) if _is_pdf(data) else [Page(_office_text(data))]
        if not any(page.text.strip() or page.picture for page in pages):
            raise BadDocument(NO_TEXT)
        return pages


@dataclass(frozen=True)
class ReadText:
    """For an index."""

    filename: str

    def run(self, data: bytes) -> str:
        if _is_pdf(data):
            text = "\n\n".join(page.text for page in _pdf_pages(data, max_pictures=0))
        elif needs_parser(data):
            text = _office_text(data)
        elif is_html(self.filename):
            text = _html_text(decode_text(data))
        else:
            text = decode_text(data)
        _check_length(len(text))
        if not text.strip():
            raise BadDocument(NO_TEXT if _is_pdf(data) else "It has no text")
        return text


@dataclass(frozen=True)
class ReadChunks:
    filename: str
    tokenizer: str  # As JSON.
    max_tokens: int
    overlap_tokens: int

    def splitter(self) -> "TextSplitter":
        from semantic_text_splitter import TextSplitter

        return TextSplitter.from_huggingface_tokenizer_str(self.tokenizer, self.max_tokens, self.overlap_tokens)

    def run(self, data: bytes) -> list[str]:
        text = ReadText(self.filename).run(data)
        return self.splitter().chunks(text)


def needs_parser(data: bytes) -> bool:
    return _is_pdf(data) or data.startswith((ZIP_MARK, OLD_OFFICE_MARK))


def is_html(filename: str) -> bool:
    return PurePath(filename).suffix.lower() in HTML_SUFFIXES


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with any line ends. Nothing tells one legacy code page from another, so none is read."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UnsupportedDocument(
            "It is neither a PDF, an Office document nor Unicode text. If it is text, save it as UTF-8"
        )
    return text


def _is_pdf(data: bytes) -> bool:
    return data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(PDF_MARK)


def _check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise BadDocument(f"It has more than {MAX_CHARACTERS:,} characters of text")


def _pdf_pages(data: bytes, max_pictures: int) -> list[Page]:
    import pypdfium2 as pdfium  # type: ignore[import-untyped]

    try:
        with closing(pdfium.PdfDocument(data)) as document:
            texts = list(_page_texts(document))
            pictures_all = len(texts) <= min(MAX_PICTURED_PAGES, max_pictures)
            pictured = [number for number, text in enumerate(texts) if max_pictures and (pictures_all or not text)]
            if len(pictured) > max_pictures:
                raise BadDocument(f"It has {len(pictured)} pages without text, and the limit is {max_pictures} images")
            pictures = {number: _picture(document[number]) for number in pictured}
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise BadDocument("The PDF is encrypted. Save it without its password") from None
        raise BadDocument("The PDF is damaged or cut short") from None
    return [Page(text, pictures.get(number)) for number, text in enumerate(texts)]


def _page_texts(document: Any) -> Iterator[str]:
    characters = 0
    for page in document:
        with closing(page):
            text = page.get_textpage().get_text_range()
        characters += len(text)
        _check_length(characters)
        # PDFium marks a hyphen that only ends a line as U+FFFE.
        yield text.replace("\r\n", "\n").replace("\ufffe", "").replace("\0", "").strip()


def _picture(page: Any) -> bytes:
    file = io.BytesIO()
    with closing(page):
        page.render(scale=PICTURE_SIDE / max(page.get_size())).to_pil().convert("RGB").save(file, "JPEG", quality=90)
    return file.getvalue()


def _office_text(data: bytes) -> str:
    if data.startswith(OLD_OFFICE_MARK):
        raise UnsupportedDocument(
            "It is an Office document that has a password or is in the old format. Save it as .docx, .pptx or .xlsx"
        )
    try:
        names = zipfile.ZipFile(io.BytesIO(data)).namelist()
    except zipfile.BadZipFile:
        raise BadDocument("It is damaged or cut short") from None
    readers = {"word/": _docx_text, "ppt/": _pptx_text, "xl/": _xlsx_text}
    for folder, read in readers.items():
        if any(name.startswith(folder) for name in names):
            text = read(io.BytesIO(data))
            _check_length(len(text))
            return text.replace("\0", "")
    raise UnsupportedDocument("It is an archive, and not a .docx, .pptx or .xlsx document")


def _docx_text(file: io.BytesIO) -> str:
    import mammoth  # type: ignore[import-untyped]

    without_bytes = mammoth.images.img_element(lambda _: {})
    return _html_text(mammoth.convert_to_html(file, convert_image=without_bytes, external_file_access=False).value)


def _pptx_text(file: io.BytesIO) -> str:
    from pptx import Presentation

    slides = []
    for number, slide in enumerate(Presentation(file).slides, 1):
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        text = "\n".join(filter(None, [*_shape_texts(slide.shapes), notes.text if notes else ""]))
        if text:
            slides.append(f"[slide {number}]\n{text}")
    return "\n\n".join(slides)


def _shape_texts(shapes: Any) -> Iterator[str]:
    from pptx.shapes.graphfrm import GraphicFrame
    from pptx.shapes.group import GroupShape

    for shape in shapes:
        if isinstance(shape, GroupShape):
            yield from _shape_texts(shape.shapes)
        elif shape.has_text_frame:
            yield shape.text.replace("\v", "\n")
        elif isinstance(shape, GraphicFrame) and shape.has_table:
            yield _table([cell.text for cell in row.cells] for row in shape.table.rows)


def _xlsx_text(file: io.BytesIO) -> str:
    """A formula gives the value that it had when the file was saved."""
    from openpyxl import load_workbook  # type: ignore[import-untyped]

    sheets = []
    for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # Some programs state a wrong size.
        table = _table(sheet.iter_rows(values_only=True))
        if table:
            sheets.append(f"[sheet {sheet.title}]\n{table}")
    return "\n\n".join(sheets)


def _table(rows: Iterable[Iterable[object]]) -> str:
    texts = (["" if cell is None else str(cell) for cell in row] for row in rows)
    return "\n".join(" | ".join(cells) for cells in texts if any(cells))


def _html_text(html: str) -> str:
    from markdownify import markdownify

    text: str = markdownify(html, strip=["a", "img"], escape_asterisks=False, escape_underscores=False)
    return text


def serve() -> None:
    """Reads limits, a job and then a document from standard input, and writes the result or why there is none."""
    cpu_s, memory_bytes, job = pickle.load(sys.stdin.buffer)
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, cpu_s), (resource.RLIMIT_AS, memory_bytes)):
        _, ceiling = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling), ceiling))
    answer = sys.stdout.buffer
    sys.stdout = sys.stderr  # A parser may print.
    try:
        result = job.run(sys.stdin.buffer.read())
    except BadDocument as error:
        result = error
    except MemoryError:
        result = BadDocument(OUT_OF_MEMORY)
    except ImportError:
        raise  # The server's fault, and not the document's.
    except Exception:
        result = BadDocument("It is damaged, and can't be read")
    pickle.dump(result, answer)
    answer.flush()
