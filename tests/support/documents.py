"""Documents for tests, and vector stores that hold them."""

import io
import zipfile
import zlib

from openpyxl import Workbook
from pptx import Presentation

FONT = "<< /Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
# The standard handler, with hashes that no password gives.
LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}> >> /ID [<00> <00>]"
SCAN = b"0 0 0 rg 100 100 200 200 re f"  # A page with a drawing and no text.
OFFICE = "http://schemas.openxmlformats.org"


def pdf(*pages, is_locked=False):
    """A page is a line of text, or the bytes of its content stream."""
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [b"<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>".encode()]
    for page in pages:
        stream = zlib.compress(page if isinstance(page, bytes) else f"BT /F1 24 Tf 30 720 Td ({page}) Tj ET".encode())
        box = f"/Parent 2 0 R /MediaBox [0 0 612 792] /Contents {len(objects) + 2} 0 R /Resources {FONT}"
        objects.append(f"<< /Type /Page {box} >>".encode())
        objects.append(b"<< /Length %d /Filter /FlateDecode >>\nstream\n%b\nendstream" % (len(stream), stream))
    body = b"%PDF-1.4\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += b"%d 0 obj\n%b\nendobj\n" % (number, content)
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {LOCK if is_locked else ''} >>"
    return body + f"{table}{trailer}\nstartxref\n{len(body)}\n%%EOF\n".encode()


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return file.getvalue()


def docx(line):
    body = f"<w:body><w:p><w:r><w:t>{line}</w:t></w:r></w:p></w:body>"
    document = f'<w:document xmlns:w="{OFFICE}/wordprocessingml/2006/main">{body}</w:document>'
    return zipped({"word/document.xml": document})


def presentation(title, rows, notes):
    slides = Presentation()
    slide = slides.slides.add_slide(slides.slide_layouts.get_by_name("Title Only"))
    slide.shapes.title.text = title
    table = slide.shapes.add_table(len(rows), len(rows[0]), 0, 0, 1000, 1000).table
    for cell, value in zip(table.iter_cells(), (value for row in rows for value in row), strict=True):
        cell.text = str(value)
    slide.notes_slide.notes_text_frame.text = notes
    return _saved(slides)


def workbook(title, rows):
    book = Workbook()
    book.active.title = title
    for row in rows:
        book.active.append(row)
    return _saved(book)


def _saved(document):
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


def upload(sdk, name, data):
    return sdk.files.create(file=(name, data.encode() if isinstance(data, str) else data), purpose="assistants").id


def store_with(sdk, documents, **fields):
    """A vector store that has indexed these, and their ids by name. Each has the attribute `topic`, its name's stem."""
    ids = {name: upload(sdk, name, data) for name, data in documents.items()}
    files = [{"file_id": id, "attributes": {"topic": name.split(".")[0]}} for name, id in ids.items()]
    store = sdk.vector_stores.create(**fields)
    sdk.vector_stores.file_batches.create_and_poll(store.id, files=files, poll_interval_ms=20)
    return store.id, ids
