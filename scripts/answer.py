"""`make run`: fetches a chat model, quantizes it unless it is FP4, and asks it a question."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from anyfp4._hub import find_folder
from anyfp4.text import is_quantized

model, prompt, store = sys.argv[1:]
command = [sys.executable, "-m", "anyfp4"]
try:
    folder = source = find_folder(model)
    if not is_quantized(source):
        origin = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:8]
        folder = Path(store) / f"{Path(model).name}-{origin}-nvfp4"
except (OSError, ValueError) as error:
    sys.exit(f"anyfp4: {error}")
if not folder.exists() and (status := subprocess.call([*command, "quantize", source, folder])):
    sys.exit(status)
print(f"\n> {prompt}\n", flush=True)
sys.exit(subprocess.call([*command, "generate", "--temperature=0", "--", folder, prompt]))
