"""Writes the C code with which an export finds the functions that it calls in users' libraries.

The system's loader would pick the first library in the process with the right soname, or the first
function with the right name. So an export opens each library by its path when it is loaded, and its
kernels call through pointers. `runtime/externs.py` does the same for the JIT.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from loopwright.errors import LoopwrightError
from loopwright.runtime.elf import is_elf, read_elf
from loopwright.runtime.library import FAILURE_SECTION

FAILURE_SYMBOL = "loopwright_failure"
"""A C string in the export that says which function is missing. It is empty if none is."""

_SOURCE = f"""
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

__attribute__((visibility("hidden"), section("{FAILURE_SECTION}"))) char {FAILURE_SYMBOL}[1024];

struct call {{ void **pointer; const char *name, *path, *soname; void *library; }};
static struct call calls[] = {{CALLS}};
enum {{ COUNT = sizeof calls / sizeof *calls }};

static void *open_library(const struct call *call) {{
  struct stat status;
  if (stat(call->path, &status)) return dlopen(call->soname, RTLD_NOW); /* on another machine */
  /* The path is spelled with the bits of the inode, or the loader would answer with an old file. */
  const char *name = strrchr(call->path, '/') + 1;
  char spelling[strlen(call->path) + 2 * 64 + 1], *end = spelling + (name - call->path);
  memcpy(spelling, call->path, name - call->path);
  for (unsigned long long bits = status.st_ino; bits; bits >>= 1) {{
    if (bits & 1) *end++ = '.';
    *end++ = '/';
  }}
  strcpy(end, name);
  return dlopen(spelling, RTLD_NOW);
}}

/* 101 is ahead of the program's own constructors, which may call a kernel. */
__attribute__((constructor(101))) static void resolve(void) {{
  for (struct call *call = calls; call < calls + COUNT; call++) {{
    if ((call->library = open_library(call))) *call->pointer = dlsym(call->library, call->name);
    if (*call->pointer) continue;
    const char *reason = dlerror();
    snprintf({FAILURE_SYMBOL}, sizeof {FAILURE_SYMBOL}, "it calls %s in %s: %s", call->name,
             call->path, reason ? reason : "not found");
  }}
}}

__attribute__((destructor(101))) static void release(void) {{
  for (struct call *call = calls; call < calls + COUNT; call++)
    if (call->library) dlclose(call->library);
}}
"""


def pointer_symbol(function: str) -> str:
    """Returns the name of the variable that holds the address of an external function."""
    return f"loopwright_extern_{function}"


def resolver_source(libraries: Mapping[str, str]) -> str:
    """Returns the C code. `libraries` maps each external function to its library's path."""
    if not libraries:
        return ""
    pointers, rows = [], []
    for name, library in libraries.items():
        path = Path(library).absolute()
        texts = ", ".join(map(_c_string, (name, str(path), _soname(path))))
        pointers.append(f'__attribute__((visibility("hidden"))) void *{pointer_symbol(name)} = 0;')
        rows.append(f"{{&{pointer_symbol(name)}, {texts}, 0}}")
    return "\n".join(pointers) + _SOURCE.replace("CALLS", ", ".join(rows))


def _soname(library: Path) -> str:
    try:
        if not (is_elf(content := library.read_bytes()) and (elf := read_elf(content)).is_shared):
            raise ValueError
        return elf.soname or library.name
    except OSError as error:
        raise LoopwrightError(f"cannot read the library {library}: {error.strerror}.") from error
    except ValueError:
        raise LoopwrightError(f"{library} is not a shared library.") from None


def _c_string(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'
