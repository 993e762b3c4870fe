help([==[

Description
===========
PyTorch 1.13.0, commit Unknown, libraries of 133789240 bytes, from /usr/bin/python3


More information
================
 - Homepage: (none)
]==])

whatis([==[Description: PyTorch 1.13.0, commit Unknown, libraries of 133789240 bytes, from /usr/bin/python3]==])
whatis([==[Homepage: (none)]==])
whatis([==[URL: (none)]==])

local root = "@SITE@/prefix/software/PyTorch/1.13.0-lab"

conflict("PyTorch")

depends_on("Python/3.11-lab")

prepend_path("CMAKE_PREFIX_PATH", root)
prepend_path("EBPYTHONPREFIXES", root)
prepend_path("LIBRARY_PATH", pathJoin(root, "lib"))
setenv("EBROOTPYTORCH", root)
setenv("EBVERSIONPYTORCH", "1.13.0")
setenv("EBDEVELPYTORCH", pathJoin(root, "easybuild", "PyTorch-1.13.0-lab-easybuild-devel"))

prepend_path("EBPYTHONPREFIXES", root)
-- Built with EasyBuild version 5.4.1
