"""`halfbyte serve`: the OpenAI API over the native scheduler. It needs the extra [serve]."""
