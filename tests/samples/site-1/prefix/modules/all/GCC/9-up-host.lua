help([==[

Description
===========
GCC 12.2.0 of this host


More information
================
 - Homepage: (none)
]==])

whatis([==[Description: GCC 12.2.0 of this host]==])
whatis([==[Homepage: (none)]==])
whatis([==[URL: (none)]==])

local root = "@SITE@/prefix/software/GCC/9-up-host"

conflict("GCC")

prepend_path("CMAKE_PREFIX_PATH", root)
prepend_path("PATH", pathJoin(root, "bin"))
setenv("EBROOTGCC", root)
setenv("EBVERSIONGCC", "9-up")
setenv("EBDEVELGCC", pathJoin(root, "easybuild", "GCC-9-up-host-easybuild-devel"))

setenv("CC", "gcc")
setenv("CXX", "g++")
-- Built with EasyBuild version 5.4.1
