-- merged(a, b, ...): a new table with the entries of all, of which later ones win.
return function(...)
  local all = {}
  for _, part in ipairs({ ... }) do
    for key, value in pairs(part) do
      all[key] = value
    end
  end
  return all
end
