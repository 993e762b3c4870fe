help([==[

Description
===========
Python 3.11 of this host


More information
================
 - Homepage: (none)
]==])

whatis([==[Description: Python 3.11 of this host]==])
whatis([==[Homepage: (none)]==])
whatis([==[URL: (none)]==])

local root = "@SITE@/prefix/software/Python/3.11-lab"

conflict("Python")

prepend_path("CMAKE_PREFIX_PATH", root)
prepend_path("LIBRARY_PATH", pathJoin(root, "lib"))
prepend_path("PATH", pathJoin(root, "bin"))
prepend_path("PYTHONPATH", pathJoin(root, "lib", "python"))
setenv("EBROOTPYTHON", root)
setenv("EBVERSIONPYTHON", "3.11")
setenv("EBDEVELPYTHON", pathJoin(root, "easybuild", "Python-3.11-lab-easybuild-devel"))

-- Built with EasyBuild version 5.4.1
