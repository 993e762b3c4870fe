help([==[

Description
===========
toy, an extension for PyTorch


More information
================
 - Homepage: (none)
]==])

whatis([==[Description: toy, an extension for PyTorch]==])
whatis([==[Homepage: (none)]==])
whatis([==[URL: (none)]==])

local root = "@SITE@/prefix/software/toy/1.0-PyTorch-1.13.0-lab"

conflict("toy")

depends_on("Python/3.11-lab")

depends_on("PyTorch/1.13.0-lab")

prepend_path("CMAKE_PREFIX_PATH", root)
setenv("EBROOTTOY", root)
setenv("EBVERSIONTOY", "1.0")
setenv("EBDEVELTOY", pathJoin(root, "easybuild", "toy-1.0-PyTorch-1.13.0-lab-easybuild-devel"))

prepend_path("EBPYTHONPREFIXES", root)
-- Built with EasyBuild version 5.4.1
