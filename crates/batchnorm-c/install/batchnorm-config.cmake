# Defines batchnorm::batchnorm, which is the shared library, and batchnorm::batchnorm_static.

if(NOT TARGET batchnorm::batchnorm)
  get_filename_component(_batchnorm_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

  add_library(batchnorm::batchnorm SHARED IMPORTED)
  set_target_properties(batchnorm::batchnorm PROPERTIES
    IMPORTED_LOCATION "${_batchnorm_prefix}/lib/libbatchnorm.so.@ABI@"
    IMPORTED_SONAME "libbatchnorm.so.@ABI@"
    INTERFACE_INCLUDE_DIRECTORIES "${_batchnorm_prefix}/include")

  separate_arguments(_batchnorm_libraries UNIX_COMMAND "@STATIC_LIBS@")
  add_library(batchnorm::batchnorm_static STATIC IMPORTED)
  set_target_properties(batchnorm::batchnorm_static PROPERTIES
    IMPORTED_LOCATION "${_batchnorm_prefix}/lib/libbatchnorm.a"
    INTERFACE_LINK_LIBRARIES "${_batchnorm_libraries}"
    INTERFACE_INCLUDE_DIRECTORIES "${_batchnorm_prefix}/include")

  unset(_batchnorm_libraries)
  unset(_batchnorm_prefix)
endif()
