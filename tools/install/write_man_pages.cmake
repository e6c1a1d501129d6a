# A script: fills FOLDER with a page for INFER, for each of its commands, and for QUANTIZE.
function(write_page name)
  execute_process(COMMAND ${ARGN} --man OUTPUT_VARIABLE page COMMAND_ERROR_IS_FATAL ANY)
  file(WRITE ${FOLDER}/${name}.1 "${page}")
endfunction()

file(REMOVE_RECURSE ${FOLDER})
write_page(infer ${INFER})
execute_process(COMMAND ${INFER} --complete "" OUTPUT_VARIABLE lines COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE "\t[^\n]*\n" ";" commands "${lines}")
foreach(command ${commands})
  write_page(infer-${command} ${INFER} ${command})
endforeach()
write_page(quantize ${QUANTIZE})
